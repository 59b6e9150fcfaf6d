"""Which tests `tests/run --quick` runs: the core on every store, with nothing that waits long."""

import re

EVERY = ""
# For each file, an expression that is searched for in its tests' names and parameters.
QUICK = {
    "test_action.py": "on_defaults|a_timeout",
    "test_cli.py": EVERY,
    "test_formats.py": "test_sqlite|test_postgresql",
    "test_layout.py": EVERY,
    "test_locks.py": "sqlite|lock_status_unlock.(postgres|github)|racers.*postgres",
    "test_old_copies.py": "other_waits.*(sqlite|postgres)-direct",
    "test_pools.py": "^(?!.*program).*sqlite",
    "test_programs.py": "owns_the_streams|exit_codes|arrives_once|killing",
    "test_python.py": "threads.*sqlite|pools|bad_arguments",
    "test_queue.py": "in_order.(sqlite|server)",
    "test_simulation.py": "with_every_feature",
    "test_urls.py": EVERY,
}


def is_quick(item):
    return item.path.name in QUICK and bool(re.search(QUICK[item.path.name], item.name))
