"""The replay buffer of off-policy learners. `buffer.py` joins the parts."""
