#!/usr/bin/env bash
# Finds Python, and copies mutex.py and the post step to where a later checkout cannot wipe them.
set -euo pipefail
here=$GITHUB_ACTION_PATH/contrib/post-step source=$GITHUB_ACTION_PATH/mutex.py

# -V, because even `python -c` may import from the workspace.
python=
for candidate in python3 python; do
  if [[ $("$candidate" -V 2>/dev/null) =~ ^Python\ 3\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 9)); then
    python=$candidate
    break
  fi
done
if [ -z "$python" ]; then
  echo "::error::mutex needs Python 3.9 or newer on PATH; add actions/setup-python before this step"
  echo "version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$source")" >>"$GITHUB_OUTPUT"
  exit 1
fi

# The uses in a job read each other's files. The 2 is their format, which release 1.0.0 cannot read.
job=mutex-format2-$GITHUB_RUN_ID-${GITHUB_RUN_ATTEMPT:-1}-$GITHUB_JOB
mkdir -p "$RUNNER_TEMP/$job"
step=$(mktemp -d "$RUNNER_TEMP/$job/step-XXXXXX")

# The job's first use of this mutex.py keeps the copy, so that the others find its bytecode.
mark=copy-$(cksum <"$source")
code=$step
for earlier in "$RUNNER_TEMP/$job"/step-*; do
  [ ! -e "$earlier/$mark" ] || code=$earlier
done
if [ "$code" = "$step" ]; then
  cp "$source" "$here/start.py" "$code/"
  mkdir "$code/__pycache__" # now, so that it gets its owner below
  : >"$code/$mark"
fi

# `uses:` takes only a fixed path from the workspace. GitHub's runners keep _temp two levels up.
# Where a job's pod shares no disk with the runner, only _runner_file_commands is copied back.
if [ "$GITHUB_WORKSPACE/../../_temp" -ef "$RUNNER_TEMP" ]; then
  layout=runner hook=$RUNNER_TEMP/_runner_file_commands/mutex-post-step
else
  layout=other hook=$GITHUB_WORKSPACE/.mutex-post-step-2
fi
mkdir -p "$hook"
cp "$here"/{action.yml,hook.cjs} "$hook/"
echo '*' >"$hook/.gitignore"

# In a container we are root, and the runner could neither clear nor reuse folders of root's.
if [ "$EUID" = 0 ] && [ ! -O "$RUNNER_TEMP" ]; then
  chown -R "$(stat -c %u:%g "$RUNNER_TEMP")" "$RUNNER_TEMP/$job" "$hook" ||
    echo "::warning::mutex could not hand its folders over to the runner's user"
fi

printf '%s\n' "python=$python" "step=$job/${step##*/}" "start=$job/${code##*/}/start.py" \
  "layout=$layout" >>"$GITHUB_OUTPUT"
