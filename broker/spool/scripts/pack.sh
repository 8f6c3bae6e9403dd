# shellcheck shell=sh disable=SC2154
# Packs the folder of a finished job into one file, so that it takes two inodes. It follows spool.sh.
#
# That file is `closed`, which every wrapper takes as a sign that it may not start. It holds:
#
#   NAME:LINE             each line of the claims, of `result` and of the `run` files
#   mark:HOLDER           who had the run lock
#   log NAME FROM SIZE    where a saved log lies, with FROM counted back from the end of the file
#   end
#
# The saved logs follow. If a folder is packed again, the new lines go in front, so the logs keep their places.

# list_logs: the lines that say where the logs named on standard input will lie.
list_logs() {
    LC_ALL=C xargs wc -c -- /dev/null | awk '
        $2 ~ /^std/ { name[++count] = $2; size[count] = $1; left += $1 }
        END { for (i = 1; i <= count; i++) { printf "log %s %.0f %.0f\n", name[i], left, size[i]; left -= size[i] } }'
}

# contents HOLDER
contents() {
    [ -z "$1" ] || echo "mark:$1"
    # A poll may have read records that are still in the inbox. They are not kept again when they leave it.
    for record in "$spool/inbox/${PWD##*/}",*; do
        [ ! -e "$record" ] || echo "result:${record##*/}"
    done
    # grep fails if it finds no line, but it complains only if it could not read or write.
    { errors=$(LC_ALL=C find . -type f \( -name 'try.*' -o -name 'run*' -o -name 'tasks*' -o -name result \) \
        -exec grep -a '' /dev/null {} + 2>&1 >&3); } 3>&1
    [ -z "$errors" ] || return
    [ -z "$logs" ] || printf '%s\n' "$logs" | list_logs || return
    if [ -s closed ]; then cat closed || return; else echo end || return; fi
    [ -z "$logs" ] || printf '%s\n' "$logs" | xargs cat --
}

# pack UID HOLDER WITH_LOGS IN_USE: a folder that cannot be packed, as on a full disk, stays as it is. One that
# is IN_USE keeps its `result`, because a submission may add a manifest to that file at any moment.
pack() {
    cd "$spool/jobs/$1" 2>/dev/null || return
    logs=
    if [ -n "$3" ] && ! packed "$1" | grep -q '^log '; then
        logs=$(printf '%s\n' std* | grep -Ex 'std(out|err)(\.[0-9]+)?')
    fi
    # Over NFS, only closing a file tells that it did not fit, and `cat` checks that.
    failed=$({ { contents "$2" || echo contents >&4; } | cat >|packing || echo write >&4; } 4>&1 2>/dev/null)
    if [ -z "$failed" ] && mv -f packing closed; then
        if [ -n "${4-}" ]; then
            in_use="$in_use $1"
        elif [ -n "$3" ]; then
            whole="$whole $1"
        else
            but_logs="$but_logs $1"
        fi
    else
        rm -f packing
    fi
}

# Remove what has been packed, and the working files. A script that may submit itself again keeps its file.
# shellcheck disable=SC2086 # the uids are hexadecimal
remove_packed() {
    cd "$spool/jobs" || return
    [ -z "$whole" ] || find $whole -mindepth 1 ! -name closed ! -name 'kept.*' -delete
    [ -z "$but_logs" ] || find $but_logs -mindepth 1 ! -name closed ! -name 'kept.*' ! -name 'std*' -delete
    [ -z "$in_use" ] || find $in_use -mindepth 1 ! -name closed ! -name 'kept.*' ! -name 'std*' ! -name result -delete
}

whole='' but_logs='' in_use=''
