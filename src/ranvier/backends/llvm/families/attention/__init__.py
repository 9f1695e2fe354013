"""Attention with a running softmax, which stores no more than one block of scores.

Keys come in blocks that start at multiples of `BLOCK`. A row keeps the largest score so far, and
its total weight and weighted sum of values relative to that; each block shrinks those to the new
peak and adds its own. There are two ways to do so: `tiles` for many queries, and `single` for one.
Both do the same operations in the same order for any one row, and a key that a row cannot see adds
an exact zero. So a row's bits depend neither on the rows that come with it nor on the threads.
"""
