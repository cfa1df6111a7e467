#!/usr/bin/perl
# Runs a program in which fsync and its relatives do nothing, and report success.
#
# The arguments are the output of `uname -m`, and the command. dpkg syncs its database some twenty
# times for each package, even with `force-unsafe-io`, and each time waits for what the rest of the
# build is writing to the same disk. A build's container is discarded, so nothing needs those syncs.
#
# The seccomp filter is added to the engine's own. This is Perl because every Debian and Ubuntu has
# it. If the kernel or an emulator refuses the filter, the program runs without it.

use strict;
use warnings;

# The system calls are fsync, fdatasync, sync_file_range, syncfs and sync.
my %ARCHITECTURES = (
    x86_64  => { audit_arch => 0xC000003E, prctl => 157, syncs => [ 74, 75, 277, 306, 162 ] },
    aarch64 => { audit_arch => 0xC00000B7, prctl => 167, syncs => [ 82, 83, 84,  267, 81 ] },
);

# The constants of linux/bpf_common.h, linux/seccomp.h and linux/prctl.h.
my ( $LOAD, $JUMP_IF_EQUAL, $RETURN ) = ( 0x20, 0x15, 0x06 );
my ( $NUMBER_OFFSET,    $ARCH_OFFSET ) = ( 0, 4 );
my ( $ALLOW,            $ERRNO_ZERO )  = ( 0x7FFF0000, 0x00050000 );
my ( $SET_NO_NEW_PRIVS, $SET_SECCOMP, $MODE_FILTER ) = ( 38, 22, 2 );

my ( $machine, @command ) = @ARGV;
if ( my $arch = $ARCHITECTURES{$machine} ) {

    # An instruction is a code, how many instructions to skip if true and if false, and an operand.
    my @instructions = (
        [ $LOAD,          0, 0, $ARCH_OFFSET ],
        [ $JUMP_IF_EQUAL, 1, 0, $arch->{audit_arch} ],
        [ $RETURN,        0, 0, $ALLOW ],
        [ $LOAD,          0, 0, $NUMBER_OFFSET ],
    );
    for my $number ( @{ $arch->{syncs} } ) {
        push @instructions, [ $JUMP_IF_EQUAL, 0, 1, $number ], [ $RETURN, 0, 0, $ERRNO_ZERO ];
    }
    push @instructions, [ $RETURN, 0, 0, $ALLOW ];

    my $filter  = pack '(SCCL)*', map { @{$_} } @instructions;
    my $program = pack 'Sx6P', scalar @instructions, $filter;
    syscall $arch->{prctl}, $SET_NO_NEW_PRIVS, 1, 0, 0, 0;
    syscall $arch->{prctl}, $SET_SECCOMP, $MODE_FILTER, $program;
}
exec { $command[0] } @command or die "cannot run $command[0]: $!\n";
