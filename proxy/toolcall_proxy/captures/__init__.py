"""The HTML report on a set of captures.

cases       one capture's faults, and what became of each
summary     the totals, the table by tool and cause, and the timeline
wording     each cause in words
page        the one HTML file, made of page.html, page.css and page.js
"""
