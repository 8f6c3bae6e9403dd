# shellcheck shell=sh disable=SC2154
# Reads what a script left for the broker. It follows spool.sh.

# read_value NUMBER UID SUFFIX START BYTES
read_value() {
    dir=$spool/jobs/$2
    if [ -s "$dir/failure$3.$4" ]; then
        say failure "$1"
        head -n 1 "$dir/failure$3.$4"
        output_paths "$2" "$3" && [ -f "$stderr" ] && tail -c 2000 "$stderr"
    elif [ -f "$dir/value$3.$4" ] && [ -s "$dir/value$3.$4" ]; then
        say value "$1"
        head -c "$5" "$dir/value$3.$4" || say unread "$1"
    fi
}
