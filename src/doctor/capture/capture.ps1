# Describes this Windows machine's CUDA setup, for `cudabox doctor`. It changes nothing and sends nothing.
# Run it with the same Python environment active:  powershell -ExecutionPolicy Bypass -File capture.ps1 > capture.txt
$ErrorActionPreference = 'SilentlyContinue'

function Find-Tool([string]$Name) { (Get-Command $Name -CommandType Application | Select-Object -First 1).Source }

function Invoke-Tool([string]$Name, [string]$Arguments, [string]$Text = '') {
  $path = Find-Tool $Name
  if (-not $path) { return "(no $Name)" }
  $start = New-Object Diagnostics.ProcessStartInfo $path, $Arguments
  $start.UseShellExecute = $false
  $start.WorkingDirectory = $PSHOME
  $start.RedirectStandardInput = $start.RedirectStandardOutput = $start.RedirectStandardError = $true
  $process = [Diagnostics.Process]::Start($start)
  if (-not $process) { return "($Name does not start)" }
  $readers = $process.StandardOutput.ReadToEndAsync(), $process.StandardError.ReadToEndAsync()
  $process.StandardInput.Write($Text)
  $process.StandardInput.Close()
  if (-not [Threading.Tasks.Task]::WaitAll($readers, 20000)) {
    $process.Kill()
    return "($Name did not answer in time)"
  }
  ($readers[0].Result + $readers[1].Result) -replace "`0" -split '\r?\n' | Where-Object { $_ }
}

function Get-System {
  '# cudabox capture 1', 'subject: machine', '## os', 'ID=windows'
  "VERSION_ID=$([Environment]::OSVersion.Version)", "arch: $env:PROCESSOR_ARCHITECTURE"
  '## nvidia-smi'
  foreach ($line in Invoke-Tool nvidia-smi '') { if ($line -match 'Processes:') { break }; $line }
  '## gpus'
  $fields = 'name,driver_version,persistence_mode,compute_mode,clocks.sm,clocks.max.sm,clocks.mem,memory.total'
  $cards = Invoke-Tool nvidia-smi "--query-gpu=$fields,compute_cap --format=csv"
  # Drivers before 510 do not support compute_cap.
  if ($cards -match 'not a valid field') { Invoke-Tool nvidia-smi "--query-gpu=$fields --format=csv" } else { $cards }
}

function Get-Software {
  '## toolkits'
  $nvcc = Find-Tool nvcc
  $homes = @(if ($nvcc) { Split-Path (Split-Path $nvcc) }) + $env:CUDA_PATH + $env:CUDA_HOME +
    (Get-ChildItem "$env:ProgramFiles/NVIDIA GPU Computing Toolkit/CUDA").FullName
  foreach ($folder in $homes | Where-Object { $_ } | Select-Object -Unique) {
    if ((Invoke-Tool "$folder/bin/nvcc" '--version') -join ' ' -match 'release ([\d.]+),') {
      "$folder version=$($Matches[1]) holds=nvcc"
    }
  }
  '## nvcc'
  if ($nvcc) { "$nvcc -> $nvcc" }
  Invoke-Tool nvcc '--version'
  '## msvc'
  Invoke-Tool cl '' | Where-Object { $_ -match 'C/C\+\+|^\(' }
  '## libraries'
  foreach ($folder in $env:PATH -split [IO.Path]::PathSeparator | Where-Object { $_ }) {
    Get-ChildItem -LiteralPath $folder -Filter *.dll | Where-Object Name -Match '^(nvcuda|(cudart|cublas|cudnn)64_\d+)\.' |
      ForEach-Object { "$($_.FullName) -> $($_.FullName)" }
  }
  '## environment'
  $names = '^(PATH|CUDA_(HOME|PATH(_V\d+_\d+)?|VISIBLE_DEVICES|MODULE_LOADING)|TORCH_CUDA_ARCH_LIST|VIRTUAL_ENV|CONDA_PREFIX)$'
  Get-ChildItem env: | Where-Object Name -Match $names | ForEach-Object { "$($_.Name.ToUpper())=$($_.Value -replace '\s', ' ')" }
  '## python'
  Invoke-Tool python '--version'
  Invoke-Tool python '-B -' @'
@PACKAGES@
'@
  '## wsl'
  Invoke-Tool wsl '--version' | Select-Object -First 2
  '## docker'
  Invoke-Tool docker '--version'
  '## end'
}

# Redacts home folders, URLs, secrets and GPU UUIDs.
filter Hide-Private {
  $_ -replace '([\\/](Users|home)[\\/])[^\\/;:]+', '${1}user' -replace '://[^ ;]*', '://hidden' `
    -replace '\\\\[^\\; ]+', '\\host' -replace '[\w.-]+@[\w.-]*', 'user@host' `
    -replace '(GPU|MIG)-[0-9a-f]{4}[0-9a-f-]*', '$1-hidden' -replace '(token|secret|password|key)=[^= ;][^ ;]*', '$1=hidden' `
    -creplace '(hf|gh[a-z]|github_pat|glpat|sk|pypi|nvapi)[-_][\w-]{20,}|AKIA[A-Z0-9]{16}', 'hidden'
}

$own = $env:USERNAME, $env:COMPUTERNAME, $env:USERDOMAIN, [Environment]::UserName, [Environment]::MachineName |
  Where-Object { $_ -match '\p{L}.' -and $_ -notmatch '^(user|nvidia|cuda|python|windows|gpu)$' }
Get-System | Hide-Private
foreach ($line in Get-Software | Hide-Private) {
  foreach ($name in $own) { $line = $line -replace "(?<![\p{L}\d]|^## )$([regex]::Escape($name))(?![\p{L}\d])", 'hidden' }
  $line
}
