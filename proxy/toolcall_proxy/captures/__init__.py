"""Captures, which record how each answer came about, and the HTML report on a set of them.

capture_file    The format of a capture, and how it is saved and read.
recording       Turns a finished request into captures.
cases           Lists the faults of one capture, with the outcome of each.
summary         Adds the cases up into totals, a table by tool and cause, and a timeline.
wording         Describes each cause in words.
page            Renders the report as one HTML file, from page.html, page.css and page.js.
"""
