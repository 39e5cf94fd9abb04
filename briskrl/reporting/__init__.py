"""Aggregate metrics and write them out."""
