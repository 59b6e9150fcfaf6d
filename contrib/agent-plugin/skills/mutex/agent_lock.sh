#!/bin/sh
# Starts agent_lock.py with a Python that works. On Windows, python3 is often missing, or is a stub
# that only advertises the Microsoft Store.
helper=${0%.sh}.py
[ "${OS:-}" = Windows_NT ] || exec python3 "$helper" "$@"

# Git Bash would rewrite an id or a reason that looks like a path, such as /srv/app.
export MSYS2_ARG_CONV_EXCL='*'
! command -v cygpath >/dev/null || helper=$(cygpath -m "$helper")
for python in python3 python 'py -3'; do
  if $python -c 'import sys; sys.exit(sys.version_info < (3, 9))' </dev/null >/dev/null 2>&1; then
    exec $python "$helper" "$@"
  fi
done
echo "Nothing was done: none of python3, python and py is Python 3.9 or newer. The user installs one."
# Claude Code tells the model nothing of a slash command that fails.
[ "${1:-}" = slash ] || exit 127
