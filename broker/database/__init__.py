"""Every SQL statement, and the migrations.

Each module holds plain functions of a connection. `Database.read` and `Database.write` run them.
"""
