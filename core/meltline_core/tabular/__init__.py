"""Readers for user-supplied tables: delimited text and spreadsheet workbooks."""
