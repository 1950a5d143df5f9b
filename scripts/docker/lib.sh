# shellcheck shell=bash
# The image that build.sh makes and launch.sh runs.

source "$(dirname -- "${BASH_SOURCE[0]}")/../lib/common.sh"
offer_help "$@"

TARGET=${TARGET:-gpu}
[[ $TARGET == gpu || $TARGET == cpu ]] || fail "TARGET must be gpu or cpu, not '$TARGET'."
IMAGE=${IMAGE:-bert-recipe:$TARGET}
