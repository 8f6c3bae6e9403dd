# shellcheck shell=sh disable=SC2154
# Packs the folder of a finished job into one file, so that it takes two inodes. It follows spool.sh.
#
# That file is `closed`, which every wrapper takes as a sign that it may not start. It holds:
#
#   ./NAME:LINE           each line of the claims, of `result` and of the `run` files
#   ./mark:HOLDER         who had the run lock, and on a line of its own any reason that the broker gave
#   log NAME FROM SIZE    where a saved log lies, with FROM counted back from the end of the file
#   end
#
# The saved logs follow. If a folder is packed again, the new lines go in front, so the logs keep their places.
#
# Most folders have no logs and an empty `closed`. All of those are packed together, by a few processes that
# append to `closed`. The others are packed one by one, into a new file that then replaces `closed`.

# list_logs: the lines that say where the logs named on standard input will lie.
list_logs() {
    LC_ALL=C xargs wc -c -- /dev/null | awk '
        $2 ~ /^std/ { name[++count] = $2; size[count] = $1; left += $1 }
        END { for (i = 1; i <= count; i++) { printf "log %s %.0f %.0f\n", name[i], left, size[i]; left -= size[i] } }'
}

# lines_of UID...: the lines that a pack keeps of these folders, each as UID/NAME:LINE.
lines_of() {
    # A poll may have read records that are still in the inbox. They are not kept again when they leave it.
    # shellcheck disable=SC2012 # the names of records are plain
    QUOTING_STYLE=literal LC_ALL=C ls -- "$spool/inbox" | LC_ALL=C awk -F, -v uids="$*" '
        BEGIN { for (left = split(uids, all, " "); left; left--) wanted[all[left]] = 1 }
        $1 in wanted { print $1 "/result:" $0 }' || return
    # grep fails if it finds no line, but it complains only if it could not read or write.
    { errors=$(LC_ALL=C find "$@" -type f \( -name 'try.*' -o -name 'run*' -o -name result -o -name mark \) \
        -exec grep -a '' /dev/null {} + 2>&1 >&3); } 3>&1
    [ -z "$errors" ]
}

# contents UID HOLDER
contents() {
    [ -z "$2" ] || echo "./mark:$2"
    lines=$(lines_of "$1") || return
    printf '%s\n' "$lines" | LC_ALL=C sed "s|^$1|.|" || return
    cd "$1" || return
    [ -z "$logs" ] || printf '%s\n' "$logs" | list_logs || return
    # A pack with no end was cut short, and the files that it was made from are still here.
    if LC_ALL=C grep -qx end closed; then cat closed || return; else echo end || return; fi
    [ -z "$logs" ] || printf '%s\n' "$logs" | xargs cat --
}

# pack_alone UID HOLDER
pack_alone() {
    # Over NFS, only closing a file tells that it did not fit, and `cat` checks that.
    failed=$({ { contents "$@" || echo contents >&4; } | cat >|"$1/packing" || echo write >&4; } 4>&1 2>/dev/null)
    [ -z "$failed" ] && mv -f "$1/packing" "$1/closed" && return
    rm -f "$1/packing"
    return 1
}

# pack_together UID...: print the uids of those that were packed.
pack_together() {
    { printf '%s' "$marks" && lines_of "$@" && echo whole; } | LC_ALL=C awk -v uids="$*" '
        $0 == "whole" { whole = 1; next }
        { slash = index($0, "/"); uid = substr($0, 1, slash - 1); line[uid, ++count[uid]] = substr($0, slash) }
        END {
            for (left = whole ? split(uids, all) : 0; left; left--) {
                uid = all[left]; file = uid "/closed"
                for (i = 1; i <= count[uid]; i++) print "." line[uid, i] >>file
                print "end" >>file
                if (close(file) == 0) print uid
            }
        }'
}

# pack UID HOLDER WITH_LOGS IN_USE: a folder that cannot be packed, as on a full disk, keeps its files. One that
# is IN_USE keeps its `result`, because a submission may add a manifest to that file at any moment.
pack() {
    cd "$spool/jobs" || return
    [ -d "$1" ] || return
    logs=
    if [ -n "$3" ] && ! packed "$1" | grep -q '^log '; then
        logs=$(cd "$1" && printf '%s\n' std* | grep -Ex 'std(out|err)(\.[0-9]+)?')
    fi
    # awk would give up on all the folders at the first that it cannot write to.
    if [ -z "$logs" ] && [ ! -s "$1/closed" ] && [ -w "$1/closed" ]; then
        together="$together $1" marks="$marks${2:+$1/mark:$2
}"
    elif pack_alone "$1" "$2"; then
        done_with="$done_with $1"
    fi
    [ -z "$3" ] || with_logs="$with_logs $1 "
    [ -z "${4-}" ] || still_used="$still_used $1 "
}

# Finish packing, and remove what has been packed and the working files. A script that may submit itself again
# keeps its file.
# shellcheck disable=SC2086 # the uids are hexadecimal
remove_packed() {
    cd "$spool/jobs" || return
    [ -z "$together" ] || done_with="$done_with $(pack_together $together)"
    whole='' but_logs='' in_use=''
    for uid in $done_with; do
        case $still_used in *" $uid "*) in_use="$in_use $uid"; continue ;; esac
        case $with_logs in *" $uid "*) whole="$whole $uid" ;; *) but_logs="$but_logs $uid" ;; esac
    done
    [ -z "$whole" ] || find $whole -mindepth 1 ! -name closed ! -name 'kept.*' -delete
    [ -z "$but_logs" ] || find $but_logs -mindepth 1 ! -name closed ! -name 'kept.*' ! -name 'std*' -delete
    [ -z "$in_use" ] || find $in_use -mindepth 1 ! -name closed ! -name 'kept.*' ! -name 'std*' ! -name result -delete
}

together='' marks='' done_with='' with_logs='' still_used=''
