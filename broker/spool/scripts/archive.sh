# shellcheck shell=sh disable=SC2154
# Keeps a tenant's folder of default working directories small. It follows spool.sh, and deletes nothing.

# list_workdirs FOLDER: `ls -f` neither sorts nor examines the entries, so it stays quick in a large folder.
list_workdirs() {
    say workdirs
    QUOTING_STYLE=literal LC_ALL=C ls -f -- "$1/." 2>/dev/null
}

# archive FOLDER DESTINATION MINUTES JOB_ID...: move the working directories that have not changed for so many
# minutes. A symbolic link stays, because a relative one would break.
archive() {
    say errors
    (
        cd "$1" && mkdir -p -- "$2" || exit
        destination=$2 minutes=$3
        shift 3
        find "$@" -prune -type d -mmin "+$minutes" -exec sh -c 'mv -- "$@" "$0/"' "$destination" {} +
    ) 2>&1 | head -n 1
}
