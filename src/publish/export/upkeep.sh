# shellcheck shell=bash
# The commands of the exported upkeep workflow. See `model/shell.rs` for how they are expanded.

# An entry that cannot be locked stays as it was, and changes.md says so. The others go on.
take_updates() {
    mkdir -p "$RUNNER_TEMP/update"
    status=0
    @lock@ >"$RUNNER_TEMP/update/changes.md" || status=$?
    git add --all -- '*.lock'
    git diff --cached --binary >"$RUNNER_TEMP/update/lock.patch"
    if [ -s "$RUNNER_TEMP/update/lock.patch" ]; then
      echo changed=true >>"$GITHUB_OUTPUT"
      [ "$status" = 0 ] || echo "::warning::Some entries could not be locked, and stay as they were."
    elif [ "$status" != 0 ]; then
      exit "$status"
    fi
}

# The result is kept even if the build fails, so that the pull request can say why.
build_and_record() {
    git apply "$RUNNER_TEMP/update/lock.patch"
    status=0
    @build@ >"$RUNNER_TEMP/result.json" || status=$?
    jq --raw-output --arg entry "$ENTRY" '
      def text: gsub("[`|\\s]+"; " ") | .[:200];
      (.images // [] | map(.checks[])) as $checks
      | ([.findings[] | select(.severity == "error") | .message][0] // "") as $error
      | def names($status): [$checks[] | select(.status == $status) | .name | text] | join(", ");
        (if .ok | not then "**failed**: `\($error | text)`"
         elif .images[0].verified then "verified"
         else "built, but not verified" end) as $result
      | "| `\($entry)` | \($result) | \(names("passed")) | \(names("failed")) | \(names("not-tested")) |"
    ' "$RUNNER_TEMP/result.json" >"$RUNNER_TEMP/row.md"
    exit "$status"
}

describe_update() {
    position=0
    {
      printf '### Checks\n\n| image | result | passed | failed | not tested |\n| --- | --- | --- | --- | --- |\n'
      for image in $ENTRIES; do
        row=$RUNNER_TEMP/checks-$position/row.md
        if [ -s "$row" ]; then cat "$row"; else echo "| \`$image\` | **no result** | | | |"; fi
        position=$((position + 1))
      done
      printf '\n[The run](%s) has the logs.\n\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
      cat "$RUNNER_TEMP/update/changes.md"
    } >"$RUNNER_TEMP/whole-body.md"
    # GitHub refuses a description of more than 65,536 characters.
    head -c 65000 "$RUNNER_TEMP/whole-body.md" >"$RUNNER_TEMP/body.md"
}

# Each run replaces the branch of the last one, unless a person has committed to it.
open_pull_request() {
    bot='github-actions[bot]'
    if git fetch origin "$BRANCH" && [ "$(git log -1 --format=%an FETCH_HEAD)" != "$bot" ]; then
      echo "::error::$BRANCH has a commit by someone else. Merge or delete the branch."
      exit 1
    fi
    git switch --force-create "$BRANCH"
    git apply --index "$RUNNER_TEMP/update/lock.patch"
    git -c user.name="$bot" -c user.email="41898282+$bot@users.noreply.github.com" commit --message "$TITLE"
    git push --force origin "$BRANCH"
    [ "$RESULT" = success ] || TITLE="$TITLE (checks failed)"
    number=$(gh pr list --head "$BRANCH" --state open --json number,isCrossRepository --jq 'map(select(.isCrossRepository | not))[0].number // empty')
    if [ -n "$number" ]; then
      gh pr edit "$number" --title "$TITLE" --body-file "$RUNNER_TEMP/body.md"
    else
      gh pr create --head "$BRANCH" --base "$GITHUB_REF_NAME" --title "$TITLE" --body-file "$RUNNER_TEMP/body.md"
    fi
}
