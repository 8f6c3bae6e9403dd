# shellcheck shell=sh disable=SC2154
# What a spool keeps in case the database is restored from a backup. It follows spool.sh.
# A submission runs these too, so variables start with hb_.
#
#   serial           the database's latest serial for this site that has been acted on here
#   jobs/UID/result  a `sent` line for each manifest, one for each of the wrapper's records that has left the
#                    inbox, one for a cancel that came too late to take the run lock, and then the result
#
# Each line is written with a newline before it too, so that one cut short by a full disk spoils no other.

# note_serial NUMBER: it is overwritten in place, so that a full disk cannot empty the file.
note_serial() {
    { read -r hb_noted <"$hb_spool/serial" && [ "$hb_noted" -ge "$1" ]; } 2>/dev/null && return
    printf '%-20s\n' "$1" 2>/dev/null 1<>"$hb_spool/serial"
}

# keep_records RECORD...
keep_records() {
    for hb_record; do
        [ ! -s "$hb_spool/jobs/${hb_record%%,*}/closed" ] || continue # It was packed with the folder.
        printf '\n%s\n' "$hb_record" 2>/dev/null >>"$hb_spool/jobs/${hb_record%%,*}/result"
    done
}

# keep_cancels UID...
keep_cancels() {
    for hb_uid; do
        printf '\ncancel\n' 2>/dev/null >>"$hb_spool/jobs/$hb_uid/result"
    done
}

# keep_result UID JSON
keep_result() {
    printf '\n%s\n' "$2" 2>/dev/null >>"$hb_spool/jobs/$1/result" || [ ! -d "$hb_spool/jobs/$1" ] || say unwritten "$1"
}
