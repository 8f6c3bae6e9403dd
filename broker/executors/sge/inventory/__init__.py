"""Listing a Grid Engine cell, and working out what a job needs from it."""
