"""The second Renyi entropy, from two replicas of the world lines that are glued at a seam.

The replicas are one path of a model with several copies of each site. At the seam a ket's line goes
on as its own bra's, or is *crossed* to the other replica's. The weight of all paths with a set of
crossed sites is in proportion to that set's purity.
"""
