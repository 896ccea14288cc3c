"""The services that run an experiment, and the command line."""
