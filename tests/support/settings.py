from thoughtbeam.schema.options import SearchSettings


def make_search_settings(**values):
    sampling = {"seed": 0, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    return SearchSettings(**{"traces": 8, "stride": 50, "max_tokens": 999, **sampling, **values})
