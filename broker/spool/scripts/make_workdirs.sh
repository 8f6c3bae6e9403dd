# shellcheck shell=sh disable=SC2154
# Makes the working directories that requests name. Any of them may be on a file system that hangs, so each
# call gets only $hb_mkdir_limit seconds.

# make_workdirs DIRECTORY...: fails only if the time ran out. Other errors are reported for each job later.
make_workdirs() {
    command timeout -s KILL "$hb_mkdir_limit" mkdir -p -- "$@" >/dev/null 2>&1
    [ "$?" != 137 ]
}

# name_if_hung DIRECTORY UID...: print the uids of the directory's jobs if it hangs.
name_if_hung() {
    hb_named=$1
    shift
    make_workdirs "$hb_named" || echo " $* "
}
