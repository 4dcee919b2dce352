"""Builds and loads torch extensions: `opdock.load_extension` and `opdock.find_library`.

A warm load follows a receipt, and imports neither the registry nor a plugin.
"""
