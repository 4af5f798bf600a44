"""Finds, with array operations on the journals' rows, the steps in which the checks would find nothing new.

Such a step has the same template as the last two that the checks saw, and meets every `Condition`. Nothing here makes
a finding: any other step goes to the checks.
"""
