#!/bin/sh
# Run a batch job, and publish its state to the standard table JobStatus using only curl.
#
#   RGMA_URL=... RGMA_TOKEN=... job_wrapper.sh JOB_ID COMMAND [ARGUMENT...]
#
# The job's standard streams and exit code are preserved, and it runs even if the servlet is unreachable.

[ $# -ge 2 ] || { echo "usage: $0 JOB_ID COMMAND [ARGUMENT...]" >&2; exit 2; }
: "${RGMA_URL:?is not set}" "${RGMA_TOKEN:?is not set}"

case $1 in *[[:cntrl:]]*) echo "$0: JOB_ID must not contain control characters" >&2; exit 2 ;; esac
json_id=$(printf '%s\n' "$1" | sed 's/[\\"]/\\&/g')
shift

# publish STATE EXIT_CODE
publish() {
    # The idempotency key prevents a retry from storing a duplicate.
    key=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
    # RGMA_URL can be a comma-separated list of a site's active servlet and its standbys.
    urls=$RGMA_URL,
    while [ -n "$urls" ]; do
        url=$(printf '%s' "${urls%%,*}" | tr -d ' ')
        urls=${urls#*,}
        # Pass the token through a pipe, because other users can read a command line.
        printf 'Authorization: Bearer %s\n' "$RGMA_TOKEN" |
            curl --silent --show-error --fail --output /dev/null --max-time 10 --retry 2 --retry-connrefused \
                --header @- --header "Idempotency-Key: $key" \
                --data "[{\"jobId\": \"$json_id\", \"state\": \"$1\", \"exitCode\": $2}]" \
                --url "${url%/}/v1/tables/JobStatus/tuples" && return
    done
    echo "$0: could not publish the state $1" >&2
}

publish Running null

# A batch system signals all of a job's processes. Trap the signals so that the wrapper can report the cancellation.
failure=Failed
trap 'failure=Cancelled' INT TERM
"$@"
code=$?

if [ "$code" -eq 0 ]; then publish Done 0; else publish "$failure" "$code"; fi
exit "$code"
