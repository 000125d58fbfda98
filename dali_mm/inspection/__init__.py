"""Inspects data, recipes and the machine for the ``init``, ``check``, ``stats`` and ``doctor`` commands."""
