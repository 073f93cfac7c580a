"""Holds the program to the rules. A story decides when each check is made."""
