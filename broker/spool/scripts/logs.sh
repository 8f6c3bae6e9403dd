# shellcheck shell=sh disable=SC2154
# Reads jobs' output. It follows spool.sh.
#
# When a working directory is removed, its logs move to the spool, and later into the pack. Either can happen
# during a read.

# choose_piece SIZE: say which bytes of a log of that size follow. It fails if there are none.
choose_piece() {
    from=${offset:-$(($1 > most ? $1 - most : 0))}
    count=$(($1 - from > most ? most : $1 - from))
    say piece "$number" "$(($1))" "$from" "$count"
    [ "$count" -gt 0 ]
}

# read_file FILE: it is opened before it is measured, so it can still be read once it has been removed.
read_file() {
    [ -f "$1" ] && {
        size=$(wc -c <&3) || return
        ! choose_piece "$size" || tail -c "+$((from + 1))" <&4 | head -c "$count"
        return 0
    } 2>/dev/null 3<"$1" 4<"$1"
}

# read_saved UID NAME: a log keeps its distance from the end of the pack, even if that is packed again.
read_saved() {
    read_file "$spool/jobs/$1/$2" && return
    place=$(packed "$1" | grep -a "^log $2 ") || return
    size=${place##* } place=${place% *}
    ! choose_piece "$size" || tail -c "$((${place##* } - from))" <"$spool/jobs/$1/closed" | head -c "$count"
    return 0
}

# read_log NUMBER UID SUFFIX STREAM OFFSET BYTES ENDING: with no OFFSET, the last BYTES. A retry has added ENDING
# to the name of the file.
read_log() {
    number=$1 offset=$5 most=$6 name=$4$3
    output_paths "$2" "$3" || return
    if [ "$4" = stdout ]; then file=$stdout; else file=$stderr; fi
    [ ! -f "$file$7" ] || file=$file$7
    [ "$stdout" != "$stderr" ] || name=stdout$3
    # A log that is in neither place may have been saved between the two looks.
    read_saved "$2" "$name" || read_file "$file" || read_saved "$2" "$name" && return
    # /dev/null is an empty log, and opening a pipe would hang.
    [ ! -e "$file" ] || [ -f "$file" ] || say piece "$1" 0 0 0
}
