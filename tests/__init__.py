"""The tests. They are a package, so that a folder such as `datasets` shadows no import."""
