"""Who is asking: the agent, its conversation, and the owner name made from them."""

from __future__ import annotations

import os
import sys

SESSION_VARIABLES = {
    "claude": "CLAUDE_CODE_SESSION_ID",
    "codex": "CODEX_THREAD_ID",
    "hermes": "HERMES_SESSION_ID",
    "gemini": "GEMINI_SESSION_ID",
}
# These name the agent even where it gives no session id.
MARKER_VARIABLES = {"claude": "CLAUDECODE", "gemini": "GEMINI_CLI"}


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def short_host() -> str:
    # Importing socket for gethostname() would add a fifth to the hook's time.
    if sys.platform == "win32":
        name = setting("COMPUTERNAME")
    else:
        name = os.uname().nodename
    return name.partition(".")[0]


class Identity:
    def __init__(self, reported_session: str = "") -> None:
        """reported_session is what a hook was told, for agents that set no variable there."""
        signs = [*SESSION_VARIABLES.items(), *MARKER_VARIABLES.items()]
        self.product = next((product for product, name in signs if setting(name)), "agent")
        self.agent = setting("MUTEX_AGENT_NAME") or self.product
        self.session = (
            setting("MUTEX_SESSION_ID")
            or next(filter(None, map(setting, SESSION_VARIABLES.values())), "")
            or reported_session
        )
        self.without_session = f"{self.agent}@{short_host()}"
        derived = f"{self.without_session}:{self.session}" if self.session else self.without_session
        self.owner = setting("MUTEX_OWNER") or derived

    def took(self, owner: str, session: str | None) -> bool:
        """Whether a lock noted under this owner and session is this conversation's."""
        if session and self.session:
            return session == self.session
        # Gemini tells its hooks the session id, but not the commands that take the lock.
        return owner == self.owner or (self.product == "gemini" and owner == self.without_session)
