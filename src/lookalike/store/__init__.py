"""The only state: vectors, models, versions and the release log, in a folder or under a prefix."""
