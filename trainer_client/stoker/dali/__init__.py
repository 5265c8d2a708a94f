"""In the trainer: feeds a DALI pipeline from a Loader. Importing this imports DALI.

Of a Loader's workings it imports only `stoker.extension`.
"""

from stoker.dali.source import external_source, state_dict

__all__ = ["external_source", "state_dict"]
