"""The steps of the jobs. They join the packages below, and know nothing of the scheduler."""
