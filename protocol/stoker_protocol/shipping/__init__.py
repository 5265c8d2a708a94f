"""How a job is named, pickled and sent to a template that is no fork of the trainer.

It may import the rest of `stoker_protocol`. `snapshot_link`, `differences`, `job_sections`, `distributions`
and `parcels` serve the receiver and the server, and so import no NumPy.
"""
