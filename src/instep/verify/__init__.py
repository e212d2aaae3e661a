"""`instep verify`: a job on one worker and on several with a kill, and why they differ if they do.

`check.py` is the whole of it. The runs are ordinary ones, of a job that wraps the user's.
"""
