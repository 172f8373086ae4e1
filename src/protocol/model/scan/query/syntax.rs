//! The words of SQL that stand before a parenthesis without being a function's name.

#[rustfmt::skip]
pub(super) fn is_syntax(word: &[u8]) -> bool {
    matches!(
        word,
        b"all" | b"and" | b"any" | b"array" | b"as" | b"between" | b"bigint" | b"bit" | b"both" | b"by" |
        b"case" | b"cast" | b"char" | b"character" | b"check" | b"coalesce" | b"columns" | b"conflict" |
        b"cube" | b"current_time" | b"current_timestamp" | b"cursor" | b"dec" | b"decimal" | b"default" |
        b"distinct" | b"do" | b"else" | b"escape" | b"except" | b"exists" | b"filter" | b"first" |
        b"float" | b"for" | b"force_not_null" | b"force_null" | b"force_quote" | b"from" | b"greatest" |
        b"group" | b"grouping" | b"groups" | b"having" | b"ilike" | b"in" | b"intersect" | b"interval" |
        b"is" | b"join" | b"json_array" | b"json_arrayagg" | b"json_exists" | b"json_objectagg" |
        b"json_query" | b"json_scalar" | b"json_serialize" | b"json_table" | b"json_value" | b"lateral" |
        b"leading" | b"least" | b"like" | b"limit" | b"localtime" | b"localtimestamp" | b"materialized" |
        b"merge_action" | b"national" | b"nchar" | b"next" | b"not" | b"nullif" | b"offset" | b"on" |
        b"only" | b"operator" | b"or" | b"over" | b"overlaps" | b"passing" | b"placing" | b"query" |
        b"range" | b"repeatable" | b"return" | b"returning" | b"reverse" | b"rollup" | b"row" | b"rows" |
        b"second" | b"select" | b"set" | b"sets" | b"some" | b"symmetric" | b"then" | b"to" | b"trailing" |
        b"treat" | b"trim" | b"union" | b"using" | b"value" | b"values" | b"variadic" | b"varying" |
        b"when" | b"where" | b"with" | b"xmlattributes" | b"xmlconcat" | b"xmlelement" | b"xmlforest" |
        b"xmlnamespaces" | b"xmlparse" | b"xmlpi" | b"xmlroot" | b"xmlserialize" | b"xmltable" | b"zone"
        // The options of COPY, and the constructor of version 17.
        | b"stdin" | b"stdout" | b"json"
    )
}
