# What the CI scripts share: timed steps that may run side by side.

scratch=$(mktemp -d)
started=()
set -m # Each job gets a process group, so that one signal ends all of it.
trap 'for job in $(jobs -p); do kill -- "-$job" 2>/dev/null || true; done; rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM

# step NAME COMMAND...: the output comes when the command ends, so that steps do not mix theirs.
step() {
  local name=$1 log status TIMEFORMAT
  TIMEFORMAT="%0R s (CPU %0U s, system %0S s): $name"
  shift
  log=$(mktemp -p "$scratch")
  echo "== $name: started at $SECONDS s"
  # Under `||` or `if`, bash would let a function go on after one of its commands has failed.
  set +e
  { time { (set -e; "$@") </dev/null >"$log" 2>&1; }; } 2>"$log.time"
  status=$?
  set -e
  cat "$log.time" >>"$scratch/times"
  printf '%s\n== exit status %s after %s\n' "$(cat "$log")" $status "$(cat "$log.time")"
  return $status
}

start() {
  "$@" &
  started+=($!)
}

# Waits for what `start` began, and fails if any of it did.
finish() {
  for job in "${started[@]}"; do wait "$job"; done
  started=()
}

# conda_forge FOLDER PACKAGE...
conda_forge() {
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$PWD/$1" "${@:2}"
}
