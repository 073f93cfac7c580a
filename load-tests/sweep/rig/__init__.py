"""The processes, disks and databases of a case, and how each is made sick."""
