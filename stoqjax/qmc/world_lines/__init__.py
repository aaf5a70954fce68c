"""Path-integral Monte Carlo in continuous imaginary time.

A state is the bits at time 0 and a sorted list of kinks, at which a group of sites flips. Times are
shares of the whole, so the same state serves any inverse temperature.
"""
