# shellcheck shell=sh disable=SC2154
# Reads jobs' output. It follows spool.sh.

# read_log NUMBER UID SUFFIX STREAM OFFSET BYTES ENDING: with no OFFSET, the last BYTES. A retry has added ENDING
# to the name of the file.
read_log() {
    output_paths "$2" "$3" || return
    if [ "$4" = stdout ]; then file=$stdout; else file=$stderr; fi
    [ ! -f "$file$7" ] || file=$file$7
    # When a working directory is removed, its logs move to the spool.
    kept=$spool/jobs/$2/$4$3
    [ "$stdout" != "$stderr" ] || kept=$spool/jobs/$2/stdout$3
    [ ! -f "$kept" ] || file=$kept
    if [ ! -f "$file" ]; then
        # /dev/null is an empty log, and opening a pipe would hang.
        [ ! -e "$file" ] || say piece "$1" 0 0 0
        return
    fi
    size=$(wc -c <"$file") || return
    from=${5:-$((size > $6 ? size - $6 : 0))}
    count=$((size - from > $6 ? $6 : size - from))
    say piece "$1" "$((size))" "$from" "$count"
    [ "$count" -le 0 ] || tail -c "+$((from + 1))" <"$file" | head -c "$count"
}
