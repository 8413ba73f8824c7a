def resolve(s, p):
    return s
