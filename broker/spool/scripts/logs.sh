# shellcheck shell=sh disable=SC2154
# Reads jobs' output. It follows spool.sh.

# read_log NUMBER UID SUFFIX STREAM OFFSET BYTES ENDING: with no OFFSET, the last BYTES. A retry has added ENDING
# to the name of the file.
read_log() {
    output_paths "$2" "$3" || return
    if [ "$4" = stdout ]; then file=$stdout; else file=$stderr; fi
    [ ! -f "$file$7" ] || file=$file$7
    # When a working directory is removed, its logs move to the spool.
    name=$4$3 start=0 size=
    [ "$stdout" != "$stderr" ] || name=stdout$3
    if [ -f "$spool/jobs/$2/$name" ]; then
        file=$spool/jobs/$2/$name
    elif place=$(packed "$2" | grep -a "^log $name "); then
        file=$spool/jobs/$2/closed size=${place##* } place=${place% *}
        start=$(($(wc -c <"$file") - ${place##* }))
    elif [ ! -f "$file" ]; then
        # /dev/null is an empty log, and opening a pipe would hang.
        [ ! -e "$file" ] || say piece "$1" 0 0 0
        return
    fi
    [ -n "$size" ] || size=$(wc -c <"$file") || return
    from=${5:-$((size > $6 ? size - $6 : 0))}
    count=$((size - from > $6 ? $6 : size - from))
    say piece "$1" "$((size))" "$from" "$count"
    [ "$count" -le 0 ] || tail -c "+$((start + from + 1))" <"$file" | head -c "$count"
}
