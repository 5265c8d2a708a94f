def look_up(files, urls):
    return []
