# shellcheck shell=sh disable=SC2154
# Removes a job's working directory. It follows spool.sh. Cut short, it can be run again.

# keep_log FILE COPY
keep_log() {
    case $1 in "$workdir"/*) ;; *) return ;; esac
    [ -f "$1" ] && [ ! -L "$1" ] && [ ! -e "$2" ] || return
    if [ ! -s "$1" ]; then
        true >"$2"
    elif [ "$(($(wc -c <"$1")))" -le "$most" ]; then
        ln "$1" "$2" || { cp "$1" "$2.part" && mv "$2.part" "$2"; } || rm -f "$2.part"
    fi
}

# remove_workdir UID WORKDIR BYTES: logs of up to BYTES move to the spool, where `logs` still finds them.
remove_workdir() {
    dir=$spool/jobs/$1 workdir=$2 most=$3
    close "$1" ''
    for record in "$dir"/run*; do
        task=${record#"$dir/run"}
        output_paths "$1" "$task" || continue
        keep_log "$stdout" "$dir/stdout$task"
        [ "$stdout" = "$stderr" ] || keep_log "$stderr" "$dir/stderr$task"
    done
    say errors
    rm -rf -- "$workdir" 2>&1 | head -n 1
    [ -e "$workdir" ] || say removed
}
