# shellcheck shell=sh disable=SC2154
# Keeps a site's copies of shared inputs. The broker has set $cache.
#
#   NAME        the copy
#   NAME.stamp  what `stamp` printed when the copy was made; its own time is that of the copy's last use
#
# Jobs get copies of their own, never links. They run under this login, so they could still change a cached
# copy. Any change updates its ctime, which is part of the stamp, and a copy is used only while its stamp is
# unchanged.

# stamp FILE. Opening the file makes an NFS client fetch its attributes afresh.
stamp() {
    [ -f "$1" ] && TZ=UTC0 LC_ALL=C stat -c '%s %i %z' - <"$1"
}

# settled_stamp FILE. Where times are whole seconds, as on Lustre, a change in the same second would not show.
settled_stamp() {
    found=$(stamp "$1") || return
    case $found in *.000000000\ *) sleep 1 ;; *) sleep 0.02 ;; esac
    printf '%s\n' "$found"
}

# copy SOURCE STAMP TARGET
copy() {
    [ "$(stamp "$1")" = "$2" ] || return
    true >|"$3" && cp --reflink=auto -- "$1" "$3" && [ "$(stamp "$1")" = "$2" ] && return
    rm -f -- "$3"
    return 1
}

# make_room BYTES: remove the copies that were used longest ago, until the rest come to no more than that.
make_room() {
    rm -f ./*.part
    for file in ./*; do
        case $file in *.stamp) ;; *) [ -s "$file.stamp" ] || rm -f "$file" ;; esac
    done
    # shellcheck disable=SC2012 # the names are hexadecimal
    QUOTING_STYLE=literal ls -t | {
        total=0
        while read -r file; do
            case $file in *.stamp) ;; *) continue ;; esac
            total=$((total + $(stat -c %s "${file%.stamp}" || echo 0)))
            [ "$total" -le "$1" ] || rm -f "$file" "${file%.stamp}"
        done
    }
}

# keep NAME SOURCE STAMP ROOM: ROOM is how many bytes the other copies may take.
keep() {
    umask 077
    mkdir -p -- "$cache" && cd "$cache" && [ "$(stamp "$2")" = "$3" ] || return
    rm -f "$1" "$1.stamp"
    make_room "$4"
    copy "$2" "$3" "$1.$$.part" && chmod 400 "$1.$$.part" && mv -f "$1.$$.part" "$1" && settled_stamp "$1" >|"$1.stamp"
}

# take NAME TARGET MODE
take() {
    read -r kept 2>/dev/null <"$cache/$1.stamp" && copy "$cache/$1" "$kept" "$2" && chmod "$3" "$2" &&
        touch -c "$cache/$1.stamp"
}
