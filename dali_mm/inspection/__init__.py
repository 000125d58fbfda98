"""Looks at data and recipes without training on them, for ``init``, ``check`` and ``stats``."""
