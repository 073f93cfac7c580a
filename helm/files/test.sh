#!/bin/sh
# What `helm test` runs. It reaches the Service at HOST and PORT, under the certificate's name.
set -eu

fail() { echo "$*" >&2; exit 1; }
call() {
    path=$1
    shift
    curl -sS --noproxy '*' --max-time 150 ${CA:+--cacert "$CA"} --connect-to "::$HOST:$PORT" \
        "$@" "$SCHEME://$SERVER_NAME:$PORT$path"
}
# From a file, since the node's other users can read a command line.
echo "${TOKEN:+Authorization: Bearer $TOKEN}" >/tmp/header
as_client() { call "$@" --fail-with-body -H @/tmp/header; }

call /readyz --fail --retry 20 --retry-delay 3 --retry-all-errors -o /dev/null
echo "It is ready."

if [ -n "${TOKEN:-}" ]; then
    status=$(call /status -o /dev/null -w '%{http_code}')
    [ "$status" = 401 ] || fail "A request with no token got $status."
    echo "It refuses a request with no token."
fi
answer=$(as_client /status) || fail "$answer"
echo "It gives its status."

if [ -z "${SECTOR_SIZE:-}" ]; then
    echo "No proof is tried, since keys.kinds has no winning_post."
    exit
fi
proofd sample --kind winning_post --sector-size "$SECTOR_SIZE" >/tmp/request.json
answer=$(as_client /proofs --data-binary @/tmp/request.json -D /tmp/answer) || fail "$answer"
job=$(tr -d '\r' </tmp/answer | sed -n 's/^location: //Ip')
answer=$(as_client "$job?wait=120") || fail "$answer"
case $answer in
*'"status":"succeeded"'*) echo "It has proved and verified a $SECTOR_SIZE WinningPoSt." ;;
*) fail "The job has not succeeded: $answer" ;;
esac
