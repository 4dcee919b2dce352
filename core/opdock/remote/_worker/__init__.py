"""The program that runs on the other machine.

It travels with each job under another package name, so it imports only the standard library
and, by relative imports, itself.
"""
