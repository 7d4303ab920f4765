"""Saying before a deploy which unfinished runs today's code would block, by going over their records."""
