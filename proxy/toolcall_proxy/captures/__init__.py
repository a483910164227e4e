"""Captures, which record how each answer came about, and the HTML report on a set of them.

capture_file    The format of a capture, and how it is saved, found and read.
recording       Turns a finished request into captures.
replay          Runs the server's turn loop again over the deltas in a capture.
cases           Lists the faults of one capture, with the outcome of each.
locating        Finds the exact place of a fault in a long text.
summary         Adds the cases up into totals, tables by cause of fault and of prefix break, and a timeline.
wording         Describes each cause in words.
page            Renders the report as one HTML file, from page.html, page.css and page.js.
"""
