"""One model split over several machines. docs/distributed.md explains the idea."""
