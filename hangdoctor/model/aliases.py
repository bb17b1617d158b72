"""The names that stand for hosts and users in anonymized evidence. They hold within one copy only."""

HOST_ALIAS = "anon-host-"
USER_ALIAS = "anon-user-"
