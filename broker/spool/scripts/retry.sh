# shellcheck shell=sh disable=SC2154
# What is done to a failed attempt before the next one is sent. It follows spool.sh.

# rename_logs UID SUFFIX ENDING: the next attempt would overwrite them. A repeat finds nothing left to rename.
rename_logs() {
    output_paths "$1" "$2" || return 0
    for file in "$stdout" "$stderr"; do
        [ ! -f "$file" ] || [ -L "$file" ] || mv -f -- "$file" "$file$3"
    done
}
