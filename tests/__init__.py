import os

# The tests share the cores, where threads that spin keep the others from working. OpenMP reads this
# when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
