"""Feeds a DALI pipeline from a Loader. Importing this imports DALI."""

from stoker.dali.source import external_source, state_dict

__all__ = ["external_source", "state_dict"]
